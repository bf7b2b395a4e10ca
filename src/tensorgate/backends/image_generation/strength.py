"""The steps and strength at which OpenVINO GenAI visits the timesteps that Diffusers does in an edit."""

from collections.abc import Mapping
from typing import Any

from tensorgate.errors import InvalidArgument


def for_genai(scheduler: Mapping[str, Any], steps: int, strength: float, rescales: bool) -> tuple[int, float]:
    """Diffusers skips the first steps. Only its edit with an LCM `rescales` them all, as GenAI does.

    GenAI multiplies in float32, so a strength is moved to the middle between two counts.
    """
    name, learnt = scheduler["_class_name"], scheduler.get("original_inference_steps", 50)
    is_lcm = name == "LCMScheduler"
    whole, least = (learnt, steps) if is_lcm and rescales else (steps, 1)
    if (kept := int(whole * strength)) < least:
        raise InvalidArgument(f"a strength of {strength:g} leaves {kept} of {whole} steps; raise it")
    if name.startswith("FlowMatch") or kept == whole:
        return steps, strength
    if not is_lcm or rescales:
        return steps, (kept + 0.5) / whole
    first, *_ = places = [step * learnt // steps for step in range(steps - kept, steps)]
    if places != [first + step * (learnt - first) // kept for step in range(kept)]:
        raise InvalidArgument(
            f"with LCMScheduler, OpenVINO GenAI cannot take the last {kept} of {steps} steps; "
            f"set strength to 1, or num_inference_steps to a divisor of {learnt}"
        )
    return kept, (learnt - first + 0.5) / learnt
