"""The parts of `diptych doctor`."""
