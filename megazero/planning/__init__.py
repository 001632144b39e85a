"""Estimates of memory and step time, and the search for the best layout on a cluster."""
