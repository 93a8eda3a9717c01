"""The batch interpreter, the loop compiler and the bridge to nutpie."""
