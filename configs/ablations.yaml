# ManiPT's ablations. A row has its TRAINER.MANIPT settings (`set`), its leading cells in the paper
# (`labels`), and the paper's base, new and harmonic-mean accuracy over 11 data sets (`published`).
"Table 4: components":
  header: [Structural Bias, Cos. Consistency, LLM Enrich.]
  rows:
    none:
      set: {FUSION_TEXT: none, FUSION_VISION: none, LAMBDA: 0, ANCHOR: photo}
      labels: [false, false, false]
      published: [82.91, 64.15, 72.82]
    bias: {set: {LAMBDA: 0, ANCHOR: photo}, labels: [true, false, false], published: [84.85, 68.32, 75.71]}
    consistency:
      set: {FUSION_TEXT: none, FUSION_VISION: none, ANCHOR: photo}
      labels: [false, true, false]
      published: [82.85, 76.50, 79.54]
    bias and consistency: {set: {ANCHOR: photo}, labels: [true, true, false], published: [85.65, 77.58, 81.42]}
    all: {labels: [true, true, true], published: &full [85.82, 78.67, 82.09]}
"Table 8: structural bias":
  header: [Strategy]
  rows:
    direct tuning:
      set: {FUSION_TEXT: none, FUSION_VISION: none}
      labels: [Direct Tuning]
      published: [82.85, 76.50, 79.54]
    gate: {set: {FUSION_TEXT: gate, FUSION_VISION: gate}, labels: [Gate], published: [85.35, 78.40, 81.73]}
    additive: {labels: [Additive], published: *full}
"Table 9: text anchor":
  header: [Anchor Source]
  rows:
    one template: {set: {ANCHOR: photo}, labels: ["a photo of a {class}"], published: [85.65, 77.58, 81.42]}
    template ensemble: {set: {ANCHOR: ensemble}, labels: [Handcrafted Templates], published: [85.70, 77.80, 81.56]}
    descriptions: {labels: [LLM Descriptions], published: *full}
"Table 10: consistency terms":
  header: [Image loss, Text loss]
  rows:
    neither: {set: {LAMBDA: 0}, labels: [false, false], published: &unconstrained [84.85, 68.32, 75.71]}
    image: {set: {CONSISTENCY_TEXT: False}, labels: [true, false], published: [85.45, 73.15, 78.82]}
    text: {set: {CONSISTENCY_VISION: False}, labels: [false, true], published: [85.15, 74.80, 79.64]}
    both: {labels: [true, true], published: *full}
"Table 11: distance":
  header: [Regularization Method]
  rows:
    none: {set: {LAMBDA: 0}, labels: [No Constraint], published: *unconstrained}
    L1: {set: {DISTANCE: l1}, labels: [L1], published: [83.50, 72.45, 77.58]}
    L2: {set: {DISTANCE: l2}, labels: [L2], published: [78.95, 76.10, 77.50]}
    cosine: {labels: [Cosine], published: *full}
"Table 12: frozen features":
  header: [Variant]
  rows:
    both: {labels: [ManiPT (Full)], published: *full}
    no frozen text: {set: {FUSION_TEXT: none}, labels: [w/o Frozen Text], published: [83.45, 77.25, 80.23]}
    no frozen image: {set: {FUSION_VISION: none}, labels: [w/o Frozen Visual], published: [85.40, 78.25, 81.67]}
"Table 13: constraint target":
  header: [Constraint Target]
  rows:
    prompt features: {set: {TARGET: prompt}, labels: [Prompt Features], published: [84.65, 77.45, 80.89]}
    fused features: {labels: [Final Features], published: *full}
"Table 14: initialisation":
  header: [Initialization]
  rows:
    Kaiming uniform: {set: {INIT: kaiming_uniform}, labels: [Kaiming Uniform], published: [85.45, 78.10, 81.61]}
    normal: {labels: [Normal (std=0.02)], published: *full}
"Table 15: modality":
  header: [Method]
  rows:
    text only: {set: {PROMPT_DEPTH_VISION: 0}, labels: [Txt-only Deep Prompting], published: [85.45, 69.40, 76.60]}
    image only: {set: {PROMPT_DEPTH_TEXT: 0}, labels: [Vis-only Deep Prompting], published: [84.20, 74.85, 79.25]}
    both: {labels: [ManiPT], published: *full}
# The paper does not list the values of Figure 5, so these are our choice.
"Figure 5: lambda":
  rows:
    0: {set: {LAMBDA: 0}}
    4: {set: {LAMBDA: 4}}
    8: {set: {LAMBDA: 8}}
    12: {}
    16: {set: {LAMBDA: 16}}
    24: {set: {LAMBDA: 24}}
"Figure 6: context length":
  rows:
    2: {set: {N_CTX: 2}}
    4: {set: {N_CTX: 4}}
    8: {set: {N_CTX: 8}}
    16: {}
