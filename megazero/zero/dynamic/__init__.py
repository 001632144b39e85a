"""ZeRO for a wrapped model, whose ranks may call different modules in any order."""
