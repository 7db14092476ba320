# The builds of the programs and of both wheels read the version from here.
__version__ = "0.2.0"
