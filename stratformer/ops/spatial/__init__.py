"""Sampling, neighbours and voxels: functions of coordinates alone."""
