"""Small videos whose frames show their own index, and loopback servers that stream them."""

import re
import socket
import struct
import threading
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

GRAY_STEP = 8


def create_frame(index, size=(48, 64)):
    """Return noise, which gives each packet some length, around a gray center that encodes `index` modulo 30."""
    pixels = np.random.default_rng(index).integers(0, 255, (*size, 3), np.uint8)
    pixels[8:-8, 8:-8] = 12 + GRAY_STEP * (index % 30)
    return pixels


def read_frame_index(pixels):
    return round((pixels[16:-16, 16:-16].mean() - 11) / GRAY_STEP)


def write_video(
    path, frames=30, codec="libx264", rate=30, ticks=None, time_base=None, options=None, audio_seconds=0, configure=None
):
    """Encode `frames`, which are arrays or a count, at `ticks` of `time_base`. `configure` receives the stream."""
    frames = [create_frame(index) for index in range(frames)] if isinstance(frames, int) else frames
    with av.open(str(Path(path).absolute()), "w", container_options=options) as container:
        stream = container.add_stream(codec, rate)
        encoder = stream.codec_context
        encoder.height, encoder.width = frames[0].shape[:2]
        encoder.pix_fmt = {"mjpeg": "yuvj420p", "rawvideo": "bgr24"}.get(codec, "yuv420p")
        encoder.time_base = time_base or 1 / Fraction(rate)
        encoder.gop_size = 10
        encoder.thread_count = 1
        if codec in ("mpeg4", "wmv2"):
            encoder.options = {"qmax": "3"}  # the default bit rate blurs the index
        if codec == "libx264":
            encoder.options = {"preset": "superfast", "x264-params": "b-adapt=0:bframes=2:scenecut=0"}
        if configure:
            configure(stream)
        if audio_seconds:
            audio_stream = container.add_stream("mp2", 16000, layout="mono", bit_rate=32000)
            samples = av.AudioFrame.from_ndarray(np.zeros((1, 16000 * audio_seconds), np.int16), layout="mono")
            samples.sample_rate, samples.pts = 16000, 0
            container.mux(audio_stream.encode(samples) + audio_stream.encode())
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, format="bgr24")
            frame.pts = ticks[index] if ticks else index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return Path(path)


def list_packet_offsets(path):
    with av.open(str(path)) as container:
        return sorted(packet.pos for packet in container.demux(video=0) if packet.size and packet.pos is not None)


@contextmanager
def serve_connections(handle_connection):
    """Yield the host and port of a loopback server that calls `handle_connection(connection, stopped)`."""
    stopped = threading.Event()
    threads = []

    def run_handler(connection):
        with connection, suppress(OSError):  # the client may disconnect at any time
            handle_connection(connection, stopped)

    def accept_connections():
        while not stopped.is_set():
            with suppress(TimeoutError):
                threads.append(threading.Thread(target=run_handler, args=[server.accept()[0]], daemon=True))
                threads[-1].start()

    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(0.02)
        accept_thread = threading.Thread(target=accept_connections)
        accept_thread.start()
        try:
            yield f"127.0.0.1:{server.getsockname()[1]}"
        finally:
            stopped.set()
            accept_thread.join()


def serve_http(content, status=200, declared_length=None, stalls=False, requests=None):
    """Send `content` for any path. Without `declared_length` it is a live stream. `stalls` keeps the socket open."""

    def send_response(connection, stopped):
        request = connection.recv(4096).decode()
        if requests is not None:
            requests.append(request)
        length_header = f"Content-Length: {declared_length}\r\n" if declared_length else ""
        connection.sendall(f"HTTP/1.1 {status} Status\r\nConnection: close\r\n{length_header}\r\n".encode() + content)
        if stalls:
            stopped.wait()

    return serve_connections(send_response)


def serve_rtsp(frame_count):
    """Stream H.264 as RTP inside the RTSP connection, one NAL unit in each packet, and then stall."""
    encoder = av.CodecContext.create("libx264", "w")
    encoder.height, encoder.width, encoder.pix_fmt, encoder.time_base = 48, 64, "yuv420p", Fraction(1, 30)
    encoder.options = {"tune": "zerolatency", "x264-params": "slice-max-size=1200:threads=1:keyint=10"}
    content = b""
    sequence_number = 0
    for index in range(frame_count):
        frame = av.VideoFrame.from_ndarray(create_frame(index), format="bgr24")
        frame.pts = index
        units = re.split(b"\0?\0\0\1", bytes(encoder.encode(frame)[0]))[1:]
        for unit in units:
            sequence_number += 1
            marker = 0x80 if unit is units[-1] else 0
            packet = struct.pack(">BBHII", 0x80, marker | 96, sequence_number, 3000 * (index + 1), 1) + unit
            content += struct.pack(">cBH", b"$", 0, len(packet)) + packet
    description = "v=0\r\ns=test\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:track\r\n"

    def run_session(connection, stopped):
        while request := connection.recv(4096).decode(errors="replace"):
            if not (match := re.search(r"CSeq: \d+", request)):
                continue
            body = description if request.startswith("DESCRIBE") else ""
            headers = f"{match[0]}\r\nSession: 1\r\nTransport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n"
            connection.sendall(f"RTSP/1.0 200 OK\r\n{headers}Content-Length: {len(body)}\r\n\r\n{body}".encode())
            if request.startswith("PLAY"):
                connection.sendall(content)

    return serve_connections(run_session)
