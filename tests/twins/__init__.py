"""Twin tests: generated programs, each run on stock and with the library. CI runs a few of each kind.

    make test-twins STACK=gpu ARGS="--device cuda --jobs 7"
    make test-twins ARGS="--kind graphs --first 41 --count 1"

`graphs` takes up to an hour. Each has an operator or module from `torch.testing`'s databases and a custom operator, in
two variants that differ in one thing. Stock runs each on a cold node, and the library on two ranks or in two jobs that
share an archive. Code, outputs and gradients must equal stock's: exactly on the CPU, and within 0.1% on a GPU.

`tuners` draws hooks, timers, subclasses, views and sizes. All memory, the winners and each call of the program's own
code must equal stock's. `lightning`, `transformers` and `composer` draw options, callbacks, loggers and calls, some of
which raise. All that the program can observe must equal stock's.
"""
