import copy

import pytest
import torch
from torch import nn

from pj.models.onednn import OneDnnLinear

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


@pytest.mark.parametrize("shape", [(1, 37, 48), (5, 1, 48), (9, 48), (0, 48)])
@pytest.mark.parametrize(("has_bias", "is_trained"), [(True, True), (False, True), (False, False)])
def test_it_equals_torchs_own_layer_with_its_gradients(shape, has_bias, is_trained):
    theirs = nn.Linear(48, 70, has_bias).requires_grad_(is_trained)
    ours = copy.deepcopy(theirs)
    ours.__class__ = OneDnnLinear
    ours.weight.data = ours.weight.data.T.contiguous().T  # as the engine stores it
    inputs, results = torch.randn(shape, requires_grad=True), []
    for layer in (ours, theirs):
        output = layer(inputs)
        trained = list(layer.parameters()) if is_trained else []
        results.append([output, *torch.autograd.grad(output.sin().sum() + output.sum(), [inputs, *trained])])
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)
