"""The state of a run that no `state_dict` holds: how it is found, saved and put back."""
