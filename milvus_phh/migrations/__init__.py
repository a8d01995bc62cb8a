"""The only code that knows the formats of earlier releases.

`collections` is built on the store. The other modules are called by the code that opens the current format.
"""
