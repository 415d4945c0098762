"""Takes one of Dynamo's traces apart for another process, and puts it together there.

torch's own ``caching_precompile`` drops the guards that it cannot store, and fails on stock models.
"""
