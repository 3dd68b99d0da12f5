// The protobuf field numbers in this file must match local.proto and memory.proto.
#include "lease.hpp"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "protobuf.hpp"

namespace memlease {
namespace {

using protobuf::Reader;
using protobuf::Writer;

constexpr std::size_t kMaxPacket = 1 + 65536, kMaxDescriptors = 64;
constexpr double kForever = 1e8;

template <class Work>
auto retry_on_eintr(Work work) {
  for (;;) {
    if (const auto result = work(); result >= 0 || errno != EINTR) return result;
  }
}

}  // namespace

// One request to the daemon and its response. Each call opens a separate connection.
class Lease::Call {
 public:
  explicit Call(Lease& lease) : lease_(lease) {
    const std::lock_guard lock(lease.mutex_);
    if (lease.token_.empty()) throw no_daemon_error();
    socket_ = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (socket_ < 0) {
      throw AllocationError{"this process has no descriptor left: raise `ulimit -n`"};
    }
    lease.sockets_.insert(socket_);
    lease.socket_path_.copy(address_.sun_path, sizeof address_.sun_path - 1);
    token_ = lease.token_;
    id = ++lease.last_request_id_;

    const auto microseconds = static_cast<long>(lease.timeout_ * 1e6);
    const timeval timeout{microseconds / 1000000, microseconds % 1000000};
    for (int option : {SO_RCVTIMEO, SO_SNDTIMEO}) {
      setsockopt(socket_, SOL_SOCKET, option, &timeout, sizeof timeout);
    }
  }

  ~Call() {
    for (int fd : fds) close(fd);
    const std::lock_guard lock(lease_.mutex_);
    shutdown(socket_, SHUT_RDWR);  // A forked child may have a copy.
    close(socket_);
    lease_.sockets_.erase(socket_);
    lease_.changed_.notify_all();
  }

  void send(const char* method, const Writer& body) {
    Writer packet{std::string(1, '\0')};
    packet.add(1, method).add(2, body.bytes).add(3, token_).add(5, id);
    const auto* address = reinterpret_cast<const sockaddr*>(&address_);
    check(retry_on_eintr([&] { return ::connect(socket_, address, sizeof address_); }) == 0);
    check(retry_on_eintr([&] {
            return ::send(socket_, packet.bytes.data(), packet.bytes.size(), MSG_NOSIGNAL);
          }) > 0);
  }

  // Returns the body of the response, or throws AllocationError. It skips empty messages, which the
  // daemon sends only to show that it is alive.
  std::string receive() {
    std::string message;
    while (receive_packet(message) || message.empty()) {
    }
    const Reader response(message);
    if (response.texts(2).empty()) return std::string(response.text(1));
    const Reader error(response.text(2));
    throw AllocationError{std::string(error.text(2)), error.text(1) == "DAEMON_UNAVAILABLE"};
  }

  std::int64_t id;
  std::vector<int> fds;
  bool timed_out = false;

 private:
  // Appends one packet to `message`. Returns true if the message continues in another packet.
  bool receive_packet(std::string& message) {
    std::string packet(kMaxPacket, '\0');
    alignas(cmsghdr) char control[CMSG_SPACE(kMaxDescriptors * sizeof(int))];
    iovec part{packet.data(), packet.size()};
    msghdr header{nullptr, 0, &part, 1, control, sizeof control, 0};
    errno = 0;
    const ssize_t size =
        retry_on_eintr([&] { return recvmsg(socket_, &header, MSG_CMSG_CLOEXEC); });
    check(size > 0);
    if (const cmsghdr* rights = CMSG_FIRSTHDR(&header)) {
      fds.resize((rights->cmsg_len - CMSG_LEN(0)) / sizeof(int));
      std::memcpy(fds.data(), CMSG_DATA(rights), fds.size() * sizeof(int));
    }
    message.append(packet, 1, size - 1);
    return packet[0];
  }

  void check(bool succeeded) {
    if (succeeded) return;
    if (errno != EAGAIN) throw no_daemon_error();
    timed_out = true;
    throw AllocationError{
        "the daemon is silent: check whether it is stopped, or raise MEMLEASE_TIMEOUT"};
  }

  static AllocationError no_daemon_error() {
    return {"the daemon has gone, or this lease has ended: start a daemon with `memlease serve`",
            true};
  }

  Lease& lease_;
  int socket_;
  sockaddr_un address_{AF_UNIX, {}};
  std::string token_;
};

void Lease::connect(std::string socket_path, std::string token, double timeout) {
  const std::lock_guard lock(mutex_);
  if (ended_) return;
  socket_path_ = std::move(socket_path);
  token_ = std::move(token);
  timeout_ = std::min(timeout, kForever);
  changed_.notify_all();
}

void Lease::disconnect() {
  std::unique_lock lock(mutex_);
  token_.clear();
  for (int socket : sockets_) shutdown(socket, SHUT_RDWR);
  changed_.wait(lock, [this] { return sockets_.empty(); });
}

void Lease::end() {
  if (getpid() != pid_) return;
  const std::lock_guard lock(mutex_);
  token_.clear();
  ended_ = true;
  changed_.notify_all();
}

bool Lease::wait_for_daemon() {
  std::unique_lock lock(mutex_);
  const std::chrono::duration<double> timeout(timeout_);
  changed_.wait_for(lock, kPause);
  changed_.wait_for(lock, timeout, [this] { return ended_ || !token_.empty(); });
  return !token_.empty();
}

std::vector<Lease::Grant> Lease::allocate(const Request& request) {
  Writer body;
  body.add(1, request.device).add(2, request.needed).add(3, request.preferred);
  body.add(4, request.block_size).add(5, request.budget).add(10, request.will_retry);

  Call call(*this);
  try {
    call.send("Allocate", body);
    const std::string response = call.receive();
    std::vector<Grant> grants;
    for (std::string_view each : Reader(response).texts(1)) {
      const Reader segment(each);
      const int fd = grants.size() < call.fds.size() ? call.fds[grants.size()] : -1;
      grants.push_back({static_cast<HoldId>(segment.number(3)), segment.number(2), fd});
      add(grants.back().hold, grants.back().size);
      if (fd >= 0) keep(grants.back().hold, fd, false);
    }
    call.fds.clear();
    return grants;
  } catch (const AllocationError&) {
    // Cancel the request, so that a stalled daemon that resumes does not keep a grant for it.
    if (call.timed_out) Call(*this).send("Release", Writer().add(2, call.id));
    throw;
  }
}

void Lease::release(HoldId id, Size size) noexcept {
  const Size kept = remove(id, size);
  try {
    Call call(*this);
    call.send("Release", Writer().add(1, Writer().add(1, id).add(2, kept).bytes).add(4, true));
    call.receive();
  } catch (const AllocationError&) {
  }
}

}  // namespace memlease
