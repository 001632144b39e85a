"""Chooses an implementation of each operation, by checking and timing them on the device."""
