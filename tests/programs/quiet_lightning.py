"""train.py PACKAGE: silence Lightning as its documentation says, and only then import the callback."""

import importlib
import logging
import sys

package = importlib.import_module(sys.argv[1])
logging.getLogger(sys.argv[1]).setLevel(logging.ERROR)
callback = importlib.import_module("lightning_cudasafe").CudaSafeCallback()
package.Trainer(callbacks=[callback], logger=False)
