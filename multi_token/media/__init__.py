"""From a path, URL, bytes or array to an image, a waveform or frames."""
