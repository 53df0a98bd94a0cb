"""Each workload in each library, written the fastest way that the library documents.

A module here defines `runners(workload)`, which gives a `Runner` for each way of running it.
"""
