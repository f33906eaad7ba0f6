"""The text of a Word document, through mammoth's conversion to HTML."""

import io

lazy import mammoth

from tinygpt.data.readers.document_formats.html import convert_html_to_text
from tinygpt.data.readers.documents import DocumentFile
from tinygpt.data.warnings import UnreadableFileError, WarningKind, WarningLog

_OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"  # of a .doc file, and also of a password-protected .docx file


def extract_word_text(document: DocumentFile, warnings: WarningLog) -> str:
    if document.content.startswith(_OLE_SIGNATURE):
        raise UnreadableFileError("password-protected, or in Word's old format", "Save it as .docx with no password.")
    document.check_unzipped_size()
    stream = io.BytesIO(document.content)
    result = mammoth.convert_to_html(stream, convert_image=lambda _: [], include_embedded_style_map=False)
    if any("oMath" in message.message for message in result.messages):
        warnings.add(WarningKind.WORD_EQUATIONS)
    return convert_html_to_text(result.value, preserve_whitespace=True)
