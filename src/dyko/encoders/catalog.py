"""The built-in encoders. Their names and spaces are part of the stored schema, and must never change.

Where TRIDENT has an encoder, a later entry's space is TRIDENT's name for it, which older models store.
`feature_dim` is unset where tools store either the class token alone or with the mean of the patch tokens.
"""

from dyko.encoders.spec import IMAGENET_PREPROCESSING, EncoderSpec, Preprocessing

CC_BY_NC_ND, APACHE, OWKIN = "CC-BY-NC-ND 4.0", "Apache-2.0", "Owkin non-commercial"
TITAN_ID, QUILTNET_B_16_ID = "MahmoodLab/TITAN", "wisdomik/QuiltNet-B-16"
CTRANSPATH_ID = "1aurent/swin_tiny_patch4_window7_224.CTransPath"
KAIKO_ID = "1aurent/{}.kaiko_ai_towards_large_pathology_fms"
KAIKO_VARIANTS = {
    "kaiko-vits16": ("vit_small_patch16_224", 384),
    "kaiko-vits8": ("vit_small_patch8_224", 384),
    "kaiko-vitb16": ("vit_base_patch16_224", 768),
    "kaiko-vitb8": ("vit_base_patch8_224", 768),
    "kaiko-vitl14": ("vit_large_patch14_reg4_dinov2", 1024),
}

IMAGENET_BILINEAR = Preprocessing(interpolation="bilinear")
SYMMETRIC_BICUBIC = Preprocessing((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))
SYMMETRIC_BILINEAR = Preprocessing((0.5, 0.5, 0.5), (0.5, 0.5, 0.5), "bilinear")
H_OPTIMUS = Preprocessing((0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517), "bilinear")
HIBOU = Preprocessing((0.7068, 0.5755, 0.722), (0.195, 0.2316, 0.1816))

# fmt: off
BUILTIN_ENCODERS = {spec.name: spec for spec in (
    EncoderSpec("keep", "Astaxanthin/KEEP", "keep", space="keep", text_space="keep",
                tile_um=128, feature_dim=768, license="MIT"),
    EncoderSpec("titan", TITAN_ID, "titan", space="conch-v1.5", text_space="titan-text", aligned=False,
                tile_px=448, tile_um=224, feature_dim=768, license=CC_BY_NC_ND, gated=True),
    EncoderSpec("conch_v15", "MahmoodLab/conchv1_5", "titan", space="conch-v1.5", text_space="titan-text",
                aligned=False, text_source=TITAN_ID,
                tile_px=448, tile_um=224, feature_dim=768, license=CC_BY_NC_ND, gated=True),
    EncoderSpec("conch-z", "MahmoodLab/CONCH-Z", "conch_z", space="conch-v1.5", text_space="conch-z-text",
                tile_px=448, tile_um=224, feature_dim=768, license=CC_BY_NC_ND, gated=True),
    EncoderSpec("conch", "MahmoodLab/CONCH", "conch", space="conch", text_space="conch-text",
                tile_px=448, tile_um=256, feature_dim=512, license=CC_BY_NC_ND, gated=True),
    EncoderSpec("plip", "vinid/plip", "clip", space="plip", text_space="plip", tile_um=128, feature_dim=512),
    EncoderSpec("quiltnet", "wisdomik/QuiltNet-B-32", "open_clip", space="quiltnet", text_space="quiltnet",
                tile_um=128, feature_dim=512, license="MIT"),
    EncoderSpec("quiltnet-b-16", QUILTNET_B_16_ID, "open_clip", space=QUILTNET_B_16_ID,
                text_space=QUILTNET_B_16_ID, feature_dim=512, license="MIT"),
    EncoderSpec("uni", "MahmoodLab/UNI", "pathology_vit", space="uni", preprocessing=IMAGENET_BILINEAR,
                tile_um=128, feature_dim=1024, license=CC_BY_NC_ND, gated=True),
    EncoderSpec("uni2", "MahmoodLab/UNI2-h", "pathology_vit", space="uni2", preprocessing=IMAGENET_BILINEAR,
                tile_um=128, feature_dim=1536, license=CC_BY_NC_ND, gated=True),
    EncoderSpec("virchow", "paige-ai/Virchow", "pathology_vit", space="virchow", pooling="class+mean",
                preprocessing=IMAGENET_PREPROCESSING, license=APACHE, gated=True),
    EncoderSpec("virchow2", "paige-ai/Virchow2", "pathology_vit", space="virchow2", pooling="class+mean",
                preprocessing=IMAGENET_PREPROCESSING, license=CC_BY_NC_ND, gated=True),
    EncoderSpec("h-optimus", "bioptimus/H-optimus-0", "pathology_vit", space="h-optimus",
                preprocessing=H_OPTIMUS, feature_dim=1536, license=APACHE, gated=True),
    EncoderSpec("h-optimus-1", "bioptimus/H-optimus-1", "pathology_vit", space="hoptimus1",
                preprocessing=H_OPTIMUS, feature_dim=1536, license=CC_BY_NC_ND, gated=True),
    EncoderSpec("h0-mini", "bioptimus/H0-mini", "swiglu_timm", space="h0-mini",
                license=CC_BY_NC_ND, gated=True),
    # The model sees the central 224 px of a 256 px tile at 0.5 µm per pixel.
    EncoderSpec("gigapath", "prov-gigapath/prov-gigapath", "pathology_vit", space="gigapath",
                preprocessing=IMAGENET_PREPROCESSING, feature_dim=1536, license=APACHE, gated=True),
    EncoderSpec("mstar", "Wangyh/mSTAR", "pathology_vit", space="mstar", preprocessing=IMAGENET_BILINEAR,
                tile_um=128, feature_dim=1024, license=CC_BY_NC_ND, gated=True),
    EncoderSpec("musk", "xiangjx/musk", "musk", space="musk", preprocessing=SYMMETRIC_BICUBIC,
                tile_px=384, tile_um=192, license=CC_BY_NC_ND, gated=True),
    EncoderSpec("midnight", "kaiko-ai/midnight", "dinov2", space="midnight12k", pooling="class+mean",
                preprocessing=SYMMETRIC_BILINEAR, license="MIT"),
    *(EncoderSpec(name, KAIKO_ID.format(architecture), "pathology_vit", space=name, tile_um=128,
                  preprocessing=SYMMETRIC_BILINEAR, feature_dim=feature_dim, license="Kaiko non-commercial")
      for name, (architecture, feature_dim) in KAIKO_VARIANTS.items()),
    EncoderSpec("hibou-b", "histai/hibou-b", "dinov2", space="hibou_b", preprocessing=HIBOU,
                feature_dim=768, license=APACHE, gated=True),
    EncoderSpec("hibou-l", "histai/hibou-L", "dinov2", space="hibou_l", preprocessing=HIBOU,
                feature_dim=1024, license=APACHE, gated=True),
    EncoderSpec("phikon", "owkin/phikon", "transformers", space="phikon", pooling="class",
                preprocessing=IMAGENET_BILINEAR, feature_dim=768, license=OWKIN),
    EncoderSpec("phikon-v2", "owkin/phikon-v2", "dinov2", space="phikon-v2", feature_dim=1024, license=OWKIN),
    EncoderSpec("ctranspath", CTRANSPATH_ID, "ctranspath", space=CTRANSPATH_ID,
                preprocessing=IMAGENET_BILINEAR, tile_um=256, feature_dim=768, license="GPL-3.0"),
    EncoderSpec("dinov2-small", "facebook/dinov2-small", "dinov2", space="dinov2-small",
                feature_dim=384, license=APACHE),
)}
# fmt: on

# The names that CLAM, TRIDENT, STAMP, slide2vec and LazySlide write to feature files, and further hub ids.
EXTERNAL_NAMES = {
    "conch": ("conch_v1", "mahmood-conch"),
    "conch_v15": ("conch1_5", "conch_v1.5", "mahmood-conch1_5"),
    "quiltnet": ("quiltnet-b32",),
    "uni": ("uni_v1", "mahmood-uni"),
    "uni2": ("uni_v2", "uni2-h", "mahmood-uni2"),
    "h-optimus": ("hoptimus0",),
    "gigapath": ("prov-gigapath",),
    "midnight": ("midnight12k",),
    "kaiko-vitl14": (KAIKO_ID.format("vit_large_patch14_reg4_224"),),
}
# In other tools' files these names do not identify the weights: TRIDENT's ctranspath has CHIEF's.
AMBIGUOUS_EXTERNAL_NAMES = ("ctranspath",)
