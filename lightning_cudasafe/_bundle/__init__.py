"""The bundle on disk: its manifest, sealing, and the files of steps and anchors."""
