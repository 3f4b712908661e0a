"""The checkpoint format, and the settings that it stores."""
