"""The memory study: does a pool of the model's own answers help it, and can a probe tell when?"""
