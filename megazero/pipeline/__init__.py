"""Pipeline schedules as data, the simulator that proves them, and the one runner."""
