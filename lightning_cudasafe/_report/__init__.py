"""The report: frozen dataclasses and their views. Imports no torch."""
