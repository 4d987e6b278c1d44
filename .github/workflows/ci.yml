name: CI
on: [push, pull_request]
jobs:
  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - uses: actions/setup-node@v6
        with:
          node-version-file: package.json
      - uses: actions/checkout@v7
        with:
          repository: KaiyangZhou/Dassl.pytorch
          ref: c61a1b570ac6333bd50fb5ae06aea59002fb20bb
          path: .dassl
      - uses: actions/checkout@v7
        with:
          repository: KaiyangZhou/CoOp
          ref: ff61507c790454bce7c5052c3ac39e60772f1f89
          path: .coop
      - run: make install && .venv/bin/pip install tensorboard wilds lmdb
      - run: PYTHONPATH=$PWD/.dassl .venv/bin/python -c "import manipt.dassl"
      - run: PYTHONPATH=$PWD/.dassl COOP_CHECKOUT=$PWD/.coop bash .ci/run
