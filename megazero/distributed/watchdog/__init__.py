"""Hang detection: ends a job in which a rank has frozen, died or diverged, and names that rank.

It combines heartbeats over the rendezvous store with a flight recorder of each rank's collectives,
as PyTorch's NCCL watchdog and Flight Recorder do apart. docs/failures.md lists the diagnoses.

    flight_recorder  numbers and checksums each group's operations, on the training thread
    observer         turns the recorder, the stacks and `gpu_probe`'s reading into a `Status`
    stall_check      exchanges heartbeats, and runs a round of checking when one looks wrong
    diagnosis        finds the culprit in all ranks' statuses; `store_loss` does without them
    monitor          the threads that drive these; `watchdog` is the interface to the rest
"""
