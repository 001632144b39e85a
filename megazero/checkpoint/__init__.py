"""Weights on disk, in forms that know no layout."""
