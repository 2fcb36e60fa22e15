"""Stock GRPOTrainer's steps with a vLLM server on a CPU. It runs in vLLM's interpreter, and prints them as JSON.

TRL sends weights only through NCCL. Here it sends none and pays nothing for that, which can only make it faster.
"""

import json
import sys
from pathlib import Path
from unittest.mock import Mock, patch

from trl.generation.vllm_client import VLLMClient
from trl.generation.vllm_generation import VLLMGeneration

from steps.stock import time_stock
from steps.work import Setting, Work

if __name__ == "__main__":
    work, setting = json.loads(sys.argv[1])
    with patch.object(VLLMClient, "init_communicator", Mock()), patch.object(VLLMGeneration, "sync_weights", Mock()):
        print(json.dumps(time_stock(Work(**work), Setting(**setting | {"model": Path(setting["model"])}), "default")))
