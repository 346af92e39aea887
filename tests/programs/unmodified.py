"""unmodified.py [BAD_INDEX]: a script that has never heard of us. It prints its arguments and its callbacks."""

import sys

from support import Classifier, loader, trainer

print(sys.argv[1:])
run = trainer("cpu")
print([type(callback).__name__ for callback in run.callbacks])
run.fit(Classifier(), loader(bad=[int(sys.argv[1])] if sys.argv[1:] else []))
sys.exit(7)
