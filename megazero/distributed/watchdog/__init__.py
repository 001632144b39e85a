"""Ends a job in which a rank has frozen, died or gone its own way, and says which."""
