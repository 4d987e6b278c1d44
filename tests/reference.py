"""The unoptimised reference implementation of every method, as the papers' code bases write it.

It runs open_clip's blocks on 77 tokens for each class, puts prompts into every sequence, and shares
no code with the package. It is the oracle for outputs and gradients, and the baseline of
tools/benchmark.py.
"""

import copy

import open_clip
import torch
import torch.nn.functional as F
from open_clip.zero_shot_metadata import OPENAI_IMAGENET_TEMPLATES, SIMPLE_IMAGENET_TEMPLATES


def norm(x):
    return x / x.norm(dim=-1, keepdim=True)


def memoize(function):
    """Cache a method's result, for what the authors' code computes once at start-up."""

    def lookup(self, argument):
        key = function.__name__, argument
        if key not in self.cache:
            self.cache[key] = function(self, argument)
        return self.cache[key]

    return lookup


def encode_text(model, embeddings, tokens, deep=()):
    x = embeddings + model.positional_embedding
    for layer, block in enumerate(model.transformer.resblocks):
        if 1 <= layer <= len(deep):
            prompt = deep[layer - 1].expand(len(x), -1, -1)
            x = torch.cat([x[:, :1], prompt, x[:, 1 + prompt.shape[1] :]], 1)
        x = block(x, attn_mask=model.attn_mask)
    return model.ln_final(x)[torch.arange(len(x)), tokens.argmax(-1)] @ model.text_projection


def encode_image(model, pixels, prompts=None):
    if prompts is None:
        return model.encode_image(pixels)
    visual = model.visual
    x = visual.conv1(pixels).flatten(2).transpose(1, 2)
    x = torch.cat([visual.class_embedding.expand(len(x), 1, -1), x], 1)
    x = torch.cat([x + visual.positional_embedding, prompts[0].expand(len(x), -1, -1)], 1)
    x = visual.ln_pre(x)
    for layer, block in enumerate(visual.transformer.resblocks):
        if 1 <= layer < len(prompts):
            prompt = prompts[layer].expand(len(x), -1, -1)
            x = torch.cat([x[:, : -prompt.shape[1]], prompt], 1)
        x = block(x)
    return visual.ln_post(x[:, 0]) @ visual.proj


class ReferenceMethod:
    """Base class of the references. `p` holds the learned tensors under the package's names."""

    def __init__(self, model, classes, settings, tensors):
        self.model, self.classes, self.settings = model, classes, settings
        prototype = model.positional_embedding
        self.p = {
            name: t.detach().to(prototype, copy=True).requires_grad_()
            for name, t in tensors.items()
        }
        self.names = [name.replace("_", " ") for name in classes.names]
        self.scale = model.logit_scale.exp()
        self.cache = {}

    def tokenize(self, texts):
        return open_clip.tokenize(list(texts)).to(self.scale.device)

    def frozen(self, texts):
        return self.model.encode_text(self.tokenize(texts))

    @memoize
    def encode_template(self, template):
        return self.frozen([template.format(name) for name in self.names])

    @memoize
    def encode_descriptions(self, label):
        return self.frozen(self.classes.descriptions[label])

    @memoize
    def anchors(self, source):
        if source == "joined":
            groups = torch.stack([self.anchors("ensemble"), self.anchors("descriptions")], 1)
        elif source == "descriptions":
            groups = [self.encode_descriptions(label) for label in range(len(self.names))]
        else:
            templates = {
                "template": [self.classes.template],
                "photo": ["a photo of a {}."],
                "ensemble": [t("{}") for t in SIMPLE_IMAGENET_TEMPLATES] + [self.classes.template],
            }[source]
            groups = torch.stack([self.encode_template(template) for template in templates], 1)
        return torch.stack([norm(norm(g).mean(0)) * g.norm(dim=-1).mean() for g in groups])

    @memoize
    def embed_texts(self, count):
        has_words = self.settings.get("CTX_INIT") and not isinstance(self, ManiPT)
        words = self.settings.CTX_INIT if has_words else " ".join(["X"] * count)
        text = self.classes.template if self.settings.get("CLASS_TEXT") == "template" else "{}."
        tokens = self.tokenize([f"{words} {text.format(name)}" for name in self.names])
        lengths = (self.tokenize(self.names).argmax(1) - 1).tolist()
        return tokens, self.model.token_embedding(tokens), lengths

    def encode_prompted_text(self, ctx, deep=()):
        count, position = ctx.shape[-2], self.settings.get("CLASS_TOKEN_POSITION", "end")
        tokens, embeddings, lengths = self.embed_texts(count)
        start, ctx, suffix = (
            embeddings[:, :1],
            ctx.expand(len(tokens), -1, -1),
            embeddings[:, 1 + count :],
        )
        if position == "end":
            return encode_text(self.model, torch.cat([start, ctx, suffix], 1), tokens, deep)
        half = count // 2 if position == "middle" else 0
        rows = [
            torch.cat([start[i], ctx[i, :half], suffix[i, :n], ctx[i, half:], suffix[i, n:]])
            for i, n in enumerate(lengths)
        ]
        return encode_text(self.model, torch.stack(rows), tokens, deep)

    def image(self, pixels):
        return encode_image(self.model, pixels)

    def logits(self, pixels):
        return self.scale * norm(self.image(pixels)) @ norm(self.text()).T

    def loss(self, pixels, labels):
        return F.cross_entropy(self.logits(pixels), labels)


class ZeroshotCLIP(ReferenceMethod):
    def text(self):
        return self.anchors(self.settings.TEXT)


class ZeroshotCLIP2(ZeroshotCLIP):
    pass


class KernelHead(ZeroshotCLIP):
    """Before it is fitted; test_head.py has the head's reference."""


class LinearProbe(ReferenceMethod):
    def logits(self, pixels):
        return F.linear(self.image(pixels), self.p["weight"], self.p["bias"])


class CoOp(ReferenceMethod):
    def text(self):
        return self.encode_prompted_text(self.p["ctx"])


class KgCoOp(CoOp):
    weight = "W"

    def loss(self, pixels, labels):
        text = norm(self.text())
        logits = self.scale * norm(self.image(pixels)) @ text.T
        gap = 1 - (text * norm(self.encode_template(self.classes.template))).sum(1).mean()
        return F.cross_entropy(logits, labels) + self.settings[self.weight] * gap


class SparseKgCoOp(KgCoOp):
    weight = "ALPHA"

    def text(self):
        dense = super().text()
        rank = dense.abs().argsort(1, descending=True).argsort(1)
        return dense * (rank < round(self.settings.KEEP * dense.shape[1]))

    def loss(self, pixels, labels):
        return (
            super().loss(pixels, labels)
            + self.settings.LAMBDA * self.p["ctx"].detach().abs().mean()
        )


class CoCoOp(ReferenceMethod):
    def logits(self, pixels):
        p, images = self.p, norm(self.image(pixels))
        hidden = F.linear(images, p["meta_net.linear1.weight"], p["meta_net.linear1.bias"]).relu()
        shifts = F.linear(hidden, p["meta_net.linear2.weight"], p["meta_net.linear2.bias"])
        return torch.stack(
            [
                self.scale * image @ norm(self.encode_prompted_text(p["ctx"] + shift)).T
                for image, shift in zip(images, shifts, strict=True)
            ]
        )


class IVLP(ReferenceMethod):
    def text(self):
        return self.encode_prompted_text(self.p["text_prompts"][0], self.p["text_prompts"][1:])

    def image(self, pixels):
        return encode_image(self.model, pixels, self.p.get("vision_prompts"))


class PromptSRC(IVLP):
    def loss(self, pixels, labels):
        text, image = norm(self.text()), norm(self.image(pixels))
        teacher = [
            self.encode_template(template("{}")) for template in OPENAI_IMAGENET_TEMPLATES[:60]
        ]
        frozen_text = norm(torch.stack(teacher).mean(0))
        frozen_image = norm(encode_image(self.model, pixels))
        logits = self.scale * image @ text.T
        target = (self.scale * frozen_image @ frozen_text.T).log_softmax(1)
        return (
            F.cross_entropy(logits, labels)
            + self.settings.TEXT_LOSS_WEIGHT * (text - frozen_text).abs().mean()
            + self.settings.IMAGE_LOSS_WEIGHT * (image - frozen_image).abs().mean()
            + (target.exp() * (target - logits.log_softmax(1))).mean()
        )


class MaPLe(IVLP):
    def image(self, pixels):
        prompts = [
            F.linear(prompt, self.p[f"couplings.{i}.weight"], self.p[f"couplings.{i}.bias"])
            for i, prompt in enumerate(self.p["text_prompts"])
        ]
        return encode_image(self.model, pixels, prompts)


class CoPrompt(MaPLe):
    sample_fraction = 0.0  # which description this step uses, as a fraction of their count

    def adapt(self, x, name, ratio):
        hidden = F.linear(x, self.p[f"{name}.down.weight"]).relu()
        return ratio * F.linear(hidden, self.p[f"{name}.up.weight"]).relu() + (1 - ratio) * x

    def text(self):
        return self.adapt(super().text(), "text_adapter", 0.2)

    def image(self, pixels):
        return self.adapt(super().image(pixels), "image_adapter", 0.1)

    def loss(self, pixels, labels):
        text, image = norm(self.text()), norm(self.image(pixels))
        descriptions = [self.encode_descriptions(label) for label in range(len(self.names))]
        selected = torch.stack(
            [features[int(self.sample_fraction * len(features))] for features in descriptions]
        )
        pairs = [(text, norm(selected)), (image, norm(encode_image(self.model, pixels)))]
        if self.settings.DISTILL == "cosine":
            gap = sum(1 - (a * b).sum(1).mean() for a, b in pairs)
        else:
            gap = sum(((a - b) ** 2).mean() for a, b in pairs)
        return F.cross_entropy(self.scale * image @ text.T, labels) + self.settings.W * gap


class ManiPT(IVLP):
    def fuse(self, z, h, modality):
        mode = self.settings[f"FUSION_{modality.upper()}"]
        alpha = {"additive": 0.5, "none": 0.0}.get(mode)
        if alpha is None:
            alpha = self.p[f"fuse_{modality}.gate"].sigmoid()
        return norm(alpha * norm(z) + (1 - alpha) * norm(h))

    def compute_branches(self, pixels):
        """For each modality: prompted, fused and anchor features."""
        w = self.anchors(self.settings.ANCHOR)
        z_txt = (
            w if self.settings.FROZEN_TEXT == "anchor" else self.anchors(self.settings.FROZEN_TEXT)
        )
        h_txt = self.text() if "text_prompts" in self.p else z_txt
        z_vis, h_vis = encode_image(self.model, pixels), self.image(pixels)
        return {
            "vision": (h_vis, self.fuse(z_vis, h_vis, "vision"), z_vis),
            "text": (h_txt, self.fuse(z_txt, h_txt, "text"), w),
        }

    def logits(self, pixels):
        modalities = self.compute_branches(pixels)
        return self.scale * modalities["vision"][1] @ modalities["text"][1].T

    def loss(self, pixels, labels):
        modalities = self.compute_branches(pixels)
        loss = F.cross_entropy(
            self.scale * modalities["vision"][1] @ modalities["text"][1].T, labels
        )
        for modality, (h, f, anchor) in modalities.items():
            if self.settings[f"CONSISTENCY_{modality.upper()}"] and f"{modality}_prompts" in self.p:
                target = f if self.settings.TARGET == "fused" else norm(h)
                distance = {
                    "cosine": (1 - (target * norm(anchor)).sum(1)).mean(),
                    "l1": (h - anchor).abs().mean(),
                    "l2": ((h - anchor) ** 2).mean(),
                }[self.settings.DISTANCE]
                loss = loss + self.settings.LAMBDA * distance
        return loss


class ManiPTPlus(ManiPT):
    """Before its head is fitted. The prompted branch has the updates merged into its weights."""

    def image(self, pixels):
        model = copy.deepcopy(self.model)
        for key in [key for key in self.p if key.endswith(".up.weight")]:
            _, layer, name = key.split(".")[1].split("/")
            update = self.p[key] @ self.p[key.replace(".up.", ".down.")]
            attention = model.visual.transformer.resblocks[int(layer)].attn
            weight = attention.in_proj_weight + torch.cat([update * (c == name) for c in "qkv"])
            del attention.in_proj_weight
            attention.in_proj_weight = weight
        return encode_image(model, pixels, self.p.get("vision_prompts"))


class TipAdapter(ZeroshotCLIP):
    def logits(self, pixels):
        return self.classify(norm(self.image(pixels)), self.p["alpha"], self.p["beta"])

    def classify(self, features, alpha, beta):
        values = F.one_hot(self.p["cache_labels"].long(), len(self.names)).to(features)
        affinity = torch.exp(-beta * (1 - features @ self.p["cache_keys"].T))
        return alpha * affinity @ values + self.scale * features @ norm(self.text()).T

    def search(self, features, labels):
        def count_correct(pair):
            return (self.classify(norm(features), *pair).argmax(1) == labels).sum()

        alphas = [0.1 + i * (self.settings.MAX_ALPHA - 0.1) / 20 for i in range(20)]
        betas = [0.1 + i * (self.settings.MAX_BETA - 0.1) / 200 for i in range(200)]
        return max([(alpha, beta) for beta in betas for alpha in alphas], key=count_correct)


class TipAdapterF(TipAdapter):
    pass


class ProGrad(CoOp):
    def embed_texts(self, count):
        words = self.settings.CTX_INIT
        prefix = "X " * (count - len(words.split())) + words
        tokens = self.tokenize([f"{prefix} {name}." for name in self.names])
        return tokens, self.model.token_embedding(tokens), None

    def compute_gradient(self, pixels, labels):
        """Return the gradient of the step, and whether the two losses conflict."""
        text = norm(self.encode_template(self.settings.CTX_INIT + " {}."))
        zero_shot = (self.scale * norm(self.image(pixels)) @ text.T).softmax(1)
        divergence = F.kl_div(self.logits(pixels).log_softmax(1), zero_shot, reduction="batchmean")
        (general,) = torch.autograd.grad(divergence, self.p["ctx"])
        (domain,) = torch.autograd.grad(self.loss(pixels, labels), self.p["ctx"])
        product = (domain * general).sum()
        if product >= 0:
            return domain, False
        return domain - self.settings.LAMBDA * product / general.square().sum() * general, True


class TPT(CoOp):
    def adapt(self, views):
        optimizer = torch.optim.AdamW([self.p["ctx"]], self.settings.LR)
        entropies = torch.distributions.Categorical(logits=self.logits(views)).entropy()
        confident = entropies.argsort()[: int(self.settings.SELECTION * len(views))]
        for _ in range(self.settings.STEPS):
            optimizer.zero_grad()
            mean = self.logits(views)[confident].softmax(1).mean(0)
            (-mean * mean.log()).sum().backward()
            optimizer.step()
        return self.logits(views[:1])[0]


class StatA(ZeroshotCLIP):
    def transduce(self, features):
        """Return the assignments of the unit `features`, in fp64."""
        settings, x, anchor = self.settings, features.double(), norm(self.text()).double()
        cosines = (x @ x.T).fill_diagonal_(-1)
        is_neighbour = cosines.argsort(1, descending=True).argsort(1) < settings.NEIGHBOURS
        graph = settings.LAPLACIAN_WEIGHT * cosines * is_neighbour / settings.NEIGHBOURS
        z = prior = (self.scale * x @ anchor.T).softmax(1)
        anchor_variance = (z[..., None] * (x[:, None] - anchor) ** 2).sum((0, 1)) / len(x)
        means, variances = anchor, anchor_variance
        for _ in range(settings.ITERATIONS + 1):
            gaussians = torch.distributions.Normal(means, variances.sqrt())
            likelihoods = gaussians.log_prob(x[:, None]).sum(2)
            for _ in range(5):
                z = (prior.log() + likelihoods / 50 + (graph + graph.T) / 2 @ z).softmax(1)
            counts = z.argmax(1).bincount(minlength=len(anchor))[:, None]
            beta = counts / (counts + settings.ALPHA)
            weights = (z / z.sum(0))[..., None]
            means = norm(beta * norm((weights * x[:, None]).sum(0)) + (1 - beta) * anchor)
            variances = beta * (weights * (x[:, None] - means) ** 2).sum(0)
            variances += (1 - beta) * (anchor_variance + (anchor - means) ** 2)
        return z


class PromptKD(ReferenceMethod):
    def distil(self, pixels, teacher):
        """Return the loss for the reference `teacher`, which has all classes."""
        p, temperature = self.p, self.settings.TEMPERATURE
        x = encode_image(self.model, pixels, p["vision_prompts"])
        x = F.linear(x, p["projector.0.weight"], p["projector.0.bias"])
        x = F.batch_norm(x, None, None, p["projector.1.weight"], p["projector.1.bias"], True)
        x = F.linear(x.relu(), p["projector.3.weight"], p["projector.3.bias"])
        with torch.no_grad():
            text, target = norm(teacher.text()), (teacher.logits(pixels) / temperature).softmax(1)
        student = (self.scale * norm(x) @ text.T / temperature).softmax(1)
        return self.settings.KD_WEIGHT * temperature**2 * (target * (target / student).log()).mean()


def reference_for(method, model):
    """Return the reference implementation of `method`, on the open_clip `model`."""
    from . import reference_baselines  # It builds on this module.

    reference_class = (globals() | vars(reference_baselines))[type(method).__name__]
    return reference_class(model, method.classes, method.settings, method.state_dict())
