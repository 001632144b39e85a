"""`import deepspeed` gives megazero, for scripts and libraries that are not to be changed.

accelerate has a fixed list of backends, so there is nothing to plug into. Instead a finder at the
front of `sys.meta_path` makes the modules that `names` lists, and the package's metadata.
"""
