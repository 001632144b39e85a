"""What `import deepspeed` finds in a spawned worker, such as a DataLoader's.

The worker imports its parent's script again, with the parent's sys.path but without its finder.
"""

import importlib
import sys

from megazero.compat.alias import install

del sys.modules[__name__]
install()
importlib.import_module(__name__)
