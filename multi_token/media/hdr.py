"""High dynamic range, as phones record it, brought to the sRGB that encoders were trained on (ITU-R BT.2100)."""

import numpy as np

PQ, HLG = TRANSFERS = 16, 18  # As H.273 numbers them.
_WHITE = 203  # In cd/m², after BT.2408.
_KNEE = 0.8  # Of white. Above it highlights are compressed.
_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_TO_SRGB = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32)


def tone_mapped(pixels: np.ndarray, transfer: int) -> np.ndarray:
    """From (height, width, 3) in 16 bits and BT.2020's colours, to 8 bits."""
    signal = np.linspace(0, 1, 2**16)
    if transfer == PQ:
        root = signal ** (1 / 78.84375)
        nits = 10_000 * ((root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)
        light = nits.astype(np.float32)[pixels]
    else:
        scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        light = scene.astype(np.float32)[pixels]
        light *= 1000 * (light @ _LUMINANCE)[..., None] ** 0.2  # For a display of 1,000 cd/m².
    linear = (light / _WHITE @ _TO_SRGB.T).clip(0)
    peak = linear.max(-1, keepdims=True).clip(_KNEE)
    linear *= (_KNEE + (1 - _KNEE) * np.tanh((peak - _KNEE) / (1 - _KNEE))) / peak  # This keeps the hue.
    encoded = np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
    return (255 * encoded).round().clip(0, 255).astype(np.uint8)
