"""`gpuslice run --detach`: commands that wait and run in the background, as with Slurm's `sbatch`.

A *job* is one detached command, with a grant of its own. Its command line and environment may hold secrets, so they
never reach the placer. They stay in the *spool*, a private folder of the user's. One *dispatcher* process waits for
the grants of all jobs in a spool, and starts a *supervisor* process for each grant that becomes active. The
supervisor runs the command and writes its *log*. A *sweep* is a set of jobs made from one command and a list of
arguments.

Read `submit.py` first, and then `dispatcher.py` and `supervisor.py`, which is the order in which a job meets them.
`via.py` hands a job to another host, which then submits it in the same way.
"""
