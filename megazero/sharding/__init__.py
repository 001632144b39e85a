"""What part of a parameter a rank holds, and values that do not depend on the answer."""
