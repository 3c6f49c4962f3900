"""The settings of the published recipe and of the default method. A model file stores all of them."""

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from dyko.methods.training import TrainingSchedule


class PaperSettings(TrainingSchedule):
    prototypes: int = Field(default=10, ge=1, le=100)  # M
    retrieved: int = Field(default=10, ge=1, le=100)  # K
    temperature: PositiveFloat = 0.1  # τ
    consistency: NonNegativeFloat = 1.0  # λ; 0 disables the consistency loss
    heads: int = Field(default=8, ge=1, le=64)
    waki: bool = True  # False: only the visual stream
    dsca: bool = True  # False: mean pooling of each stream
    bank_size: int | None = Field(
        default=None, ge=1, le=100_000
    )  # None: the whole bank, or `default_pattern_count`
    tokens: int = Field(default=16, ge=0, le=64)  # learned tokens after each class description
    consistency_tiles: int = Field(default=256, ge=1)  # tiles sampled to estimate the consistency loss
    learning_rate: PositiveFloat = 1e-3
    tile_attention: bool = True  # False: the tiles of a prototype share its attention over concepts


class DefaultSettings(PaperSettings):
    # Gradient descent, which is optional.
    updates: NonNegativeInt = 0
    heads: int = Field(default=1, ge=1, le=64)
    consistency_tiles: int = Field(default=1024, ge=1)
    training_tiles: int = Field(default=1024, ge=2)  # per bag
    key_gain: PositiveFloat = 10.0  # large enough that a few updates change the attention
    tile_attention: bool = False

    # Tissue metric. Variances are relative to the mean within-slide variance.
    max_metric_exponent: NonNegativeFloat = 0.45
    variance_floor: PositiveFloat = 0.02  # so that unobserved directions keep some weight
    effective_samples: PositiveFloat = 20.0  # independent samples of its tissue in one slide
    stain_penalty: PositiveFloat = 1.5
    half_weight_slides: PositiveFloat = 50.0  # a bank of this many slides has the weight 0.5

    # Readout. Kernel weights are relative to that of the pooled visual stream.
    contrast: bool = True  # False: no term for the contrast between a bag's prototypes
    contrast_weight: PositiveFloat = 1.5
    contrast_offset: NonNegativeFloat = 0.3  # the weight of the bag mean in the contrast
    knowledge_weight: NonNegativeFloat = 0.45
    ridge: PositiveFloat = 0.5
    prior_strength: NonNegativeFloat = 0.15  # RMS of the prior's scores; the targets have a magnitude of 0.5

    # Calibration.
    folds: int = Field(default=4, ge=2, le=32)
    prior_logit_scale: PositiveFloat = 5.5  # times log(C): the factor from scores to logits, before any data
    prior_log_scale_std: PositiveFloat = 0.45
    prior_effect_size: PositiveFloat = 0.5  # assumed for a class that cannot be held out
    single_patient_discount: PositiveFloat = 0.6  # of the logit scale, with such a class

    # Lesion attention. Scores are in standard deviations of the other classes' tiles.
    lesion_ridge: PositiveFloat = 2.0
    lesion_iterations: NonNegativeInt = 2
    min_centering: float = Field(default=0.5, ge=0, le=1)  # the fraction of its bag's mean that a tile loses
    selection_sharpness: PositiveFloat = 2.0
    attention_sharpness: PositiveFloat = 4.0
    max_lesion_logit: PositiveFloat = 4.0
    lesion_prior_bags: NonNegativeFloat = 4.0  # a trusted concept or text counts as this many bags
    negative_mark_weight: NonNegativeFloat = 0.5  # of a tile that is marked for another class
    fitted_gap_discount: PositiveFloat = 0.4  # the expected held-out gap, as a fraction of the gap in the fit
    zero_shot_temperature: PositiveFloat = 0.01

    # The log odds that a class is focal.
    gate_bias: float = -2.5
    gate_peak_weight: NonNegativeFloat = 1.5
    gate_bulk_weight: NonNegativeFloat = 2.5
    gate_readout_weight: NonNegativeFloat = 0.5
    gate_asymmetry_weight: NonNegativeFloat = 3.0
    gate_concentration_weight: NonNegativeFloat = 16.0
    gate_min_tiles: PositiveFloat = 32.0  # smaller bags count against it
    gate_knowledge_weight: NonNegativeFloat = 6.0

    # Self-training on unlabeled bags.
    pseudo_label_weight: NonNegativeFloat = 0.5
    pseudo_label_fraction: float = Field(default=0.3, ge=0, le=1)
    max_pseudo_labels: NonNegativeInt = 32  # per class
    self_training_rounds: NonNegativeInt = 2


DEFAULT_SETTINGS = DefaultSettings()
