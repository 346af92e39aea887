"""Rules, tracing and provenance: what a failing step can be made to tell."""
