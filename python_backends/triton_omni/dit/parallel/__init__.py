"""One DiT stage on several devices, each of which computes a share of a span's patches.

Rank 0, the leader, is the stage's own process. The followers only run passes, and never see a job.
"""
