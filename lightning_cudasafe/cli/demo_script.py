"""An ordinary training script, with no line of ours. One mask marks its unlabelled pixels with 255."""

import torch
from torch import nn
from torch.utils.data import DataLoader


class Segmenter(nn.Module):
    """Five classes, and no `ignore_index`."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 5, 1))
        self.criterion = nn.CrossEntropyLoss()

    def forward(self, image: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.criterion(self.net(image), mask)


def main() -> None:
    torch.manual_seed(0)
    images = torch.randn(256, 3, 16, 16)
    masks = torch.randint(0, 5, (256, 16, 16))
    masks[173, 4, 2:5] = 255
    photos = [{"file": f"street_{i:04d}.png", "image": images[i], "mask": masks[i]} for i in range(256)]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Segmenter().to(device)
    optimizer = torch.optim.Adam(model.parameters())
    for batch in DataLoader(photos, batch_size=8, shuffle=True):  # type: ignore[arg-type]
        optimizer.zero_grad()
        model(batch["image"].to(device), batch["mask"].to(device)).backward()
        optimizer.step()


if __name__ == "__main__":
    main()
