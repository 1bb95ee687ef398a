"""The formats of draft heads. Each is one file with a `HeadConfig`, and one line here."""

from srt.models.heads.configs import HeadConfig
from srt.models.heads.formats.assistant import AssistantConfig
from srt.models.heads.formats.dflash import DFlashConfig
from srt.models.heads.formats.eagle import Eagle1Config
from srt.models.heads.formats.eagle3 import Eagle3Config
from srt.models.heads.formats.graft import GraftConfig
from srt.models.heads.formats.mtp import MtpConfig

# A folder is of the first format that detects it. EAGLE's come last: they go by tensors' names.
HEAD_FORMATS: dict[str, type[HeadConfig]] = {
    GraftConfig.kind: GraftConfig,
    MtpConfig.kind: MtpConfig,
    AssistantConfig.kind: AssistantConfig,
    DFlashConfig.kind: DFlashConfig,
    Eagle3Config.kind: Eagle3Config,
    Eagle1Config.kind: Eagle1Config,
}
