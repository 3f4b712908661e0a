"""From a decoder's masks to the objects of a scene."""
