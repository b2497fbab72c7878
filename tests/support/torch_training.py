"""Trains a small network with PyTorch, and prints a digest of its weights, which is the same in every run."""

import hashlib
import os

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # Deterministic cuBLAS needs it.

import torch

torch.use_deterministic_algorithms(True)
torch.manual_seed(0)
layers = torch.nn.Linear(2048, 8192), torch.nn.GELU(), torch.nn.Dropout(0.1), torch.nn.Linear(8192, 2048)
model = torch.nn.Sequential(*layers).cuda()
optimizer = torch.optim.AdamW(model.parameters())
for step in range(3000):
    batch = torch.randn(1024, 2048, device="cuda")
    torch.nn.functional.mse_loss(model(batch), batch).backward()
    optimizer.step()
    optimizer.zero_grad()
    if step == 10:
        print("training", flush=True)
print(hashlib.sha256(b"".join(each.detach().cpu().numpy().tobytes() for each in model.parameters())).hexdigest())
