"""The CUDA and NCCL path, run without a GPU: `make cuda-check [TESTS=tests/cuda/test_x.py]`.

`native/` stands in for the CUDA runtime, the driver, cuBLAS and NCCL, beneath PyPI's CUDA build of
torch. Kernels compute nothing; all above them is real. `patches.py` has all that is changed in
Python for want of values. docs/testing.md says what this can and cannot show.

A test never starts CUDA itself. It starts processes with `tests.cuda.runs`:

    run = run_function(function, *args, ranks=2)       # `function` is importable by name
    run = run_python("pretrain_gpt.py", *flags, ranks=8)
    run = run_python("-m", "megazero", "doctor")       # no `ranks`: one process, as from a shell

    environment={...}   overrides, or a function from the rank to them; None unsets a variable
    check=False         let ranks fail, and wait for all of them to end
    fresh=True          run_python only: a new interpreter, for what torch reads as it loads

    run.values, run.statuses, run.stdout, run.stderr
    run.cards               the machine's cards on which a context was opened
    run.trace(card, *calls) dicts, in order; each has its "call" and "pid":
        communicator: comm, rank, size, max_ctas
        all_reduce, all_gather, reduce_scatter, broadcast, all_to_all, send, receive:
            comm, rank, size, count, dtype, peer, stream, batch (the same within one NCCL group)
        kernel (Triton's or Inductor's): name, stream;  matmul: name;  context: device
        step: the process's counts at the end of an optimizer step
    run.steps(card)         the `Counts` from the end of each optimizer step to the end of the next

`tests.cuda.checks.assert_sound(run, cards=N)` holds a training run to all that must be true of it.
Inside a rank, `tests.cuda.card` has `counts()`, `hang_in_compute()`, `hang_in_next_collective()`,
`current_device()` and `cuda_has_started()`. The environment describes the machine:

    STAND_IN_GPUS=8         how many cards it has; CUDA_VISIBLE_DEVICES works too
    STAND_IN_GIB=79         the free memory of each
    STAND_IN_OLD_DRIVER=1   cards are counted, and CUDA does not start
    STAND_IN_SANITIZE=1     torch's stream sanitizer raises at a race
"""
