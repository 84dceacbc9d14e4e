"""What a training tells the user before it starts."""

from nslabels.trainer.learner import Learner, Workshop


def announce(learner: Learner, shop: Workshop, role: str) -> None:
    origin, source, recipe, parts = learner.origin, learner.source, learner.recipe, learner.parts
    noise, parameters, reporter = recipe.noise, learner.parameters, shop.reporter
    device = shop.device if shop.ranks.alone else f"{shop.ranks.size} ranks of {shop.device.type}"
    mix = f" ({parts[0].count} labelled, {parts[1].count} pseudo-labelled)" if len(parts) == 2 else ""
    start = f"from the weights of {origin.name}" if origin.pretrained else f"from scratch ({origin.name})"
    reporter.note(
        f"Training a {role} {start} at {recipe.img_size} px "
        f"on {device} in {recipe.precision}: {recipe.steps:,} steps of {recipe.batch_size} images{mix}, "
        f"learning rate {recipe.lr:g}. Noise: {noise.ops} RandAugment ops of magnitude {noise.magnitude:g}"
        f"{'' if noise.color else ' without colour'}, hflip {noise.hflip:g}, dropout {recipe.drop:g}, "
        f"stochastic depth {recipe.drop_path:g}."
    )
    if source and (parameters < 0.95 * source.teacher_parameters or recipe.img_size < (source.img_size or 0)):
        reporter.note(
            f"The student ({parameters / 1e6:.1f}M parameters, {recipe.img_size} px) is smaller than its teacher "
            f"({source.teacher_parameters / 1e6:.1f}M, {source.img_size} px). Expect it to approach the teacher "
            "rather than beat it."
        )
