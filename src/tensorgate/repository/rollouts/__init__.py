"""Checked rollouts.

`rollout` decides, once for the whole server: holds, trials, labels and the operator's commands. `state_file`
stores that. The others gather the evidence in each process that answers requests: `samples` keeps recent
requests, `checks` replays them on a new version, `comparison` judges two answers, and `traffic` gives a
version on trial its calls.
"""
