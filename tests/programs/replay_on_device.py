"""replay_on_device.py BUNDLE: print the report of a replay on the GPU, as JSON."""

import sys

from lightning_cudasafe import replay

print(replay(sys.argv[1], device="cuda").to_json())
