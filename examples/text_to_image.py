"""Draws a picture with Stable Diffusion, whose UNet and VAE decoder are optimised.

python examples/text_to_image.py stable-diffusion-v1-5/stable-diffusion-v1-5 "A red kite"
"""

import argparse
import sys
import time
from pathlib import Path
from typing import Any

import diffusers
import torch

from latentops.graph import optimize


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("prompt")
    parser.add_argument("--output", type=Path, default=Path("image.png"), help="a PNG file")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--precision", choices=["bf16", "fp16"], help="of the products")
    parser.add_argument("--stock", action="store_true", help="do not optimise, for comparison")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    if options.output.is_dir() or not options.output.parent.is_dir():
        parser.error("--output must be a file in a folder that exists")
    return options


def main() -> None:
    options = parse_options()
    library: Any = diffusers
    try:
        pipeline = library.StableDiffusionPipeline.from_pretrained(options.model)
    except (OSError, ValueError) as error:
        sys.exit(f"{options.model}: {error}")
    if not options.stock:
        # With no example inputs, each is planned at its first call.
        pipeline.unet = optimize(
            pipeline.unet, constant=["encoder_hidden_states"], precision=options.precision
        )
        pipeline.vae.decoder = optimize(pipeline.vae.decoder, precision=options.precision)

    start = time.perf_counter()
    generator = torch.Generator().manual_seed(options.seed)
    result = pipeline(options.prompt, num_inference_steps=options.steps, generator=generator)
    result.images[0].save(options.output, format="PNG")
    if not options.stock:
        print(pipeline.unet.report)
    print(f"Wrote {options.output} in {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
