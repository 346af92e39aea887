"""The processes in which a diagnosis, a bisect or a debugger runs, and what a crashed run does with the answer."""
