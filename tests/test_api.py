"""The classifier and the estimator that the `manipt` package exports."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import manipt


def test_embeddings_probabilities_and_threads(run_cli, tmp_path):
    run_cli("fit photos --output-dir run")
    model, paths = manipt.load("run"), sorted(tmp_path.glob("photos/*/1?.png"))
    assert torch.allclose(model.embed(paths).norm(dim=1), torch.ones(30))
    assert torch.allclose(model.predict_proba(paths), model.logits(paths).softmax(1))
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(manipt.load("run").predict, paths)) == list(map(model.predict, paths))


def test_the_estimator_works_in_scikit_learn(run_cli, tiny_model, tmp_path):
    paths = sorted(tmp_path.glob("photos/*/?.png"))
    labels, estimator = (
        [path.parent.name for path in paths],
        manipt.FewShotClassifier(str(tiny_model[0])),
    )
    assert cross_val_score(estimator, paths, labels, cv=3).tolist() == [1, 1, 1]
    arrays, numeric_labels = np.stack([Image.open(path) for path in paths]), np.arange(30) // 10 * 5
    pipeline = make_pipeline(FunctionTransformer(np.fliplr), estimator).fit(
        arrays[::2], numeric_labels[::2]
    )
    restored = pickle.loads(pickle.dumps(pipeline))
    assert restored.predict(arrays).tolist() == numeric_labels.tolist()
    assert np.allclose(restored.predict_proba(arrays).sum(1), 1)
    with pytest.raises(manipt.ManiptError, match="30 images for 2 labels"):
        estimator.fit(paths, ["a", "b"])
