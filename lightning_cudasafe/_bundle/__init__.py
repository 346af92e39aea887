"""The bundle on disk: its manifest, saving, and the files of steps and snapshots."""
