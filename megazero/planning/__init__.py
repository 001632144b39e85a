"""Estimates of memory and step time, and the search for the best layout on a cluster.

Activation memory is counted as in Korthikanti et al. (2022), for our kernels. Time is a roofline
cost for each pass, played through the pipeline's own simulator. The search is branch and bound.
"""
