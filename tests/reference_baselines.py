"""References for TAC, TAP, MMRL, 2SFS and CLIP-LoRA, without dropout. See reference.py."""

import numpy as np
import torch
import torch.nn.functional as F
from open_clip.zero_shot_metadata import OPENAI_IMAGENET_TEMPLATES, SIMPLE_IMAGENET_TEMPLATES
from torch.func import functional_call

from .reference import ReferenceMethod, encode_image, encode_text, norm


def embed_image(visual, pixels):
    x = visual.conv1(pixels).flatten(2).transpose(1, 2)
    x = torch.cat([visual.class_embedding.expand(len(x), 1, -1), x], 1)
    return x + visual.positional_embedding


def splice(x, start, stop, tokens):
    return torch.cat([x[:, :start], tokens.expand(len(x), -1, -1), x[:, stop:]], 1)


def to_open_clip_name(name):
    """Convert "vision/3/q" to its block's parameter prefix in open_clip and `q`."""
    tower, *layer, layer_name = name.split("/")
    prefix = "visual." if tower == "vision" else ""
    return prefix + "".join(f"transformer.resblocks.{i}." for i in layer), layer_name


class ReplacedWeights(ReferenceMethod):
    """open_clip's whole model, with some of its weights replaced."""

    def features(self, pixels):
        tokens = self.tokenize(self.classes.template.format(name) for name in self.names)
        return functional_call(self.model, self.weights(), (pixels, tokens))[:2]

    def logits(self, pixels):
        image, text = self.features(pixels)
        return self.scale * image @ text.T


class CLIPLoRA(ReplacedWeights):
    def weights(self):
        weights = dict(self.model.named_parameters())
        for name in [key.split(".")[1] for key in self.p if key.endswith(".up.weight")]:
            update = self.p[f"updates.{name}.up.weight"] @ self.p[f"updates.{name}.down.weight"]
            prefix, layer_name = to_open_clip_name(name)
            if layer_name != "out":
                update = torch.cat([update * (projection == layer_name) for projection in "qkv"])
            key = prefix + (
                "attn.out_proj.weight" if layer_name == "out" else "attn.in_proj_weight"
            )
            weights[key] = weights[key] + self.settings.ALPHA / self.settings.RANK**0.5 * update
        return weights


class TwoStageFewShot(ReplacedWeights):
    stage = ""

    def weights(self):
        names = [key.removeprefix("norms.") for key in self.p if key != "classifier"]
        return {"".join(to_open_clip_name(name)): self.p[f"norms.{name}"] for name in names}

    def features(self, pixels):
        (image, text), classifier = super().features(pixels), self.p["classifier"]
        if self.stage == "norms":
            return image, text
        return image, norm(torch.where(classifier.any(), classifier, text))


class MMRL(ReferenceMethod):
    def run_blocks(self, blocks, x, modality):
        first, count = len(blocks) - self.settings.REP_DEPTH, self.settings.N_REP_TOKENS
        for layer, block in enumerate(blocks):
            if layer >= first:
                name = f"to_{modality}.{layer - first}"
                tokens = F.linear(self.p["space"], self.p[f"{name}.weight"], self.p[f"{name}.bias"])
                x = splice(x, 1, 1 if layer == first else 1 + count, tokens)
            causal = x.new_full((x.shape[1], x.shape[1]), -torch.inf).triu(1)
            x = block(x, attn_mask=causal if modality == "text" else None)
        return x

    def features(self, pixels):
        model, visual, count = self.model, self.model.visual, self.settings.N_REP_TOKENS
        tokens = self.tokenize(self.classes.template.format(name) for name in self.names)
        x = model.token_embedding(tokens) + model.positional_embedding
        x = model.ln_final(self.run_blocks(model.transformer.resblocks, x, "text"))
        text = x[torch.arange(len(x)), tokens.argmax(1) + count] @ model.text_projection
        x = visual.ln_pre(embed_image(visual, pixels))
        x = visual.ln_post(self.run_blocks(visual.transformer.resblocks, x, "vision"))
        representation = x[:, 1 : 1 + count].mean(1) @ self.p["projection.weight"]
        return norm(x[:, 0] @ visual.proj), norm(representation), norm(text)

    def logits(self, pixels):
        image, representation, text = self.features(pixels)
        alpha = self.settings.ALPHA
        return self.scale * (alpha * image @ text.T + (1 - alpha) * representation @ text.T)

    def loss(self, pixels, labels):
        image, representation, text = self.features(pixels)
        frozen = encode_image(self.model, pixels), self.encode_template(self.classes.template)
        gaps = [1 - (a * norm(b)).sum(1).mean() for a, b in zip((image, text), frozen, strict=True)]
        return (
            self.settings.ALPHA * F.cross_entropy(self.scale * image @ text.T, labels)
            + (1 - self.settings.ALPHA)
            * F.cross_entropy(self.scale * representation @ text.T, labels)
            + self.settings.REG_WEIGHT * sum(gaps)
        )


class TAC(ReferenceMethod):
    def prompts(self, modality):
        p = self.p
        clusters = F.linear(p["centres"], p[f"to_{modality}.weight"], p[f"to_{modality}.bias"])
        return [torch.cat([clusters, prompt]) for prompt in p[f"{modality}_prompts"]]

    def text(self):
        first, *deep = self.prompts("text")
        tokens = self.tokenize(
            f"{'X ' * len(first)}{self.settings.CTX_INIT} {n}." for n in self.names
        )
        x = splice(self.model.token_embedding(tokens), 1, 1 + len(first), first)
        return encode_text(self.model, x, tokens, deep)

    def image(self, pixels):
        visual, prompts = self.model.visual, self.prompts("vision")
        x = embed_image(visual, pixels)
        token_count = x.shape[1]
        x = visual.ln_pre(splice(x, token_count, token_count, prompts[0]))
        mask = x.new_zeros(x.shape[1], x.shape[1])
        mask[1:token_count, token_count : token_count + self.settings.N_CLUSTERS] = -torch.inf
        for layer, block in enumerate(visual.transformer.resblocks):
            if 0 < layer < len(prompts):
                x = splice(x, token_count, x.shape[1], prompts[layer])
            x = block(x, attn_mask=mask)
        return visual.ln_post(x[:, 0]) @ visual.proj

    def loss(self, pixels, labels, full_images=None):
        """`pixels` may be several crops of each of the `full_images`."""
        if self.settings.ANCHOR == "descriptions":
            anchor = torch.stack(
                [self.encode_descriptions(i).mean(0) for i in range(len(self.names))]
            )
        elif self.settings.ANCHOR == "ensemble":
            anchor = sum(self.encode_template(t("{}")) for t in OPENAI_IMAGENET_TEMPLATES[:60])
        else:
            anchor = self.encode_template(self.classes.template)
        text, image = norm(self.text()), norm(self.image(pixels))
        frozen = norm(encode_image(self.model, pixels if full_images is None else full_images))
        crops = len(image) // len(frozen)
        return (
            F.cross_entropy(self.scale * image @ text.T, labels.repeat(crops))
            + self.settings.TEXT_LOSS_WEIGHT * (text - norm(anchor)).abs().mean()
            + self.settings.IMAGE_LOSS_WEIGHT * (image - frozen.repeat(crops, 1)).abs().mean()
        )


class TAP(ReferenceMethod):
    stage, sample_fraction = "", None

    def bags(self):
        """For each expert and class, the texts. Every class has every attribute here."""
        bags = [[[t(name) for t in SIMPLE_IMAGENET_TEMPLATES] for name in self.names]]
        descriptions = self.classes.descriptions
        for attribute in sorted({getattr(text, "attribute", "") for text in descriptions[0]}):
            class_bags = [
                [t for t in ts if getattr(t, "attribute", "") == attribute] for ts in descriptions
            ]
            max_size = int(
                np.quantile([len(texts) for texts in class_bags], self.settings.MAX_LEN_QUANTILE)
            )
            bags.append([texts[:max_size] for texts in class_bags])
        return [[[f"a photo of a {text}" for text in bag] for bag in expert] for expert in bags]

    def prompted(self, texts):
        tokens = self.tokenize(texts)
        x = splice(self.model.token_embedding(tokens), 1, 5, self.p["ctx"])
        return norm(encode_text(self.model, x, tokens))

    def experts(self, pixels):
        visual, stop = self.model.visual, 1 + len(self.p["experts"])
        x = visual.ln_pre(splice(embed_image(visual, pixels), 1, 1, self.p["experts"]))
        for layer, block in enumerate(visual.transformer.resblocks):
            if layer:
                x = splice(x, 1, stop, x[:, 1:stop] + self.p["offsets"][layer - 1])
            x = block(x)
        return norm(visual.ln_post(x[:, :stop]) @ visual.proj).unbind(1)

    def compute_expert_logits(self, experts):
        def compute_class_logits(e, bag):
            text = self.prompted(bag)
            queries = F.linear(experts[e], self.p["query"][e], self.p["query_bias"][e])
            attention = queries @ F.linear(text, self.p["key"][e]).T / text.shape[1] ** 0.5
            return self.scale * (experts[e] * norm(attention.softmax(1) @ text)).sum(1)

        return [
            torch.stack([compute_class_logits(e, b) for b in class_bags], 1)
            for e, class_bags in enumerate(self.bags())
        ]

    def logits(self, pixels):
        first, *others = self.compute_expert_logits(self.experts(pixels))
        return self.settings.ALPHA * first + (1 - self.settings.ALPHA) / len(others) * sum(others)

    def loss(self, pixels, labels):
        experts, frozen = self.experts(pixels), norm(encode_image(self.model, pixels))
        target = (
            self.scale * frozen @ norm(self.encode_template(self.classes.template)).T
        ).softmax(1)
        loss = sum(
            F.cross_entropy(logits, labels)
            + self.settings.U2
            * F.kl_div(logits.log_softmax(1), target, reduction="sum")
            / logits.numel()
            for logits in self.compute_expert_logits(experts)
        ) / len(experts)
        if self.stage != "text":
            return loss + self.settings.U1 * (experts[0] - frozen).abs().mean()
        sampled = [
            bag[int(self.sample_fraction[e, label] * len(bag))]
            for e, class_bags in enumerate(self.bags())
            for label, bag in enumerate(class_bags)
        ]
        logits = self.scale * self.prompted(sampled) @ norm(self.frozen(sampled)).T
        contrast = logits.log_softmax(0).diagonal() + logits.log_softmax(1).diagonal()
        return loss - self.settings.U3 * contrast.mean() / 2
