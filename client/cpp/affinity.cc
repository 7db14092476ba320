#include "client/cpp/affinity.h"

#include <netdb.h>
#include <openssl/sha.h>

#include <array>
#include <map>
#include <memory>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace normd::client {
namespace {

using Digest = std::array<unsigned char, SHA256_DIGEST_LENGTH>;

Digest Sha256(const std::string& text) {
  Digest digest{};
  SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(), digest.data());
  return digest;
}

std::vector<std::string> LookUp(const std::string& host, int family) {
  const addrinfo hints{.ai_family = family, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (getaddrinfo(host.c_str(), nullptr, &hints, &first) != 0) return {};
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(first, freeaddrinfo);
  std::vector<std::string> ips;
  for (const addrinfo* one = first; one != nullptr; one = one->ai_next) {
    std::array<char, NI_MAXHOST> ip{};
    getnameinfo(one->ai_addr, one->ai_addrlen, ip.data(), ip.size(), nullptr, 0, NI_NUMERICHOST);
    ips.emplace_back(ip.data());
  }
  return ips;
}

}  // namespace

std::string Ranking::Target() const {
  return (addresses[0][0] == '[' ? "ipv6:" : "ipv4:") + absl::StrJoin(addresses, ",");
}

std::optional<Ranking> RankAddresses(const std::string& address, const std::string& affinity) {
  const std::vector<std::string> parts = absl::StrSplit(address, ':');
  if (parts.size() != 3) return std::nullopt;
  Ranking ranking{std::string(absl::StripPrefix(parts[1], "///"))};
  std::vector<std::string> ips = LookUp(ranking.host, AF_INET);
  const bool is_ipv6 = ips.empty();
  if (is_ipv6) ips = LookUp(ranking.host, AF_INET6);
  if (ips.empty()) return std::nullopt;
  std::map<Digest, std::string> ranked;
  for (const std::string& ip : ips)
    ranked[Sha256(absl::StrCat(affinity, " ", ip))] = is_ipv6 ? "[" + ip + "]" : ip;
  for (const auto& [digest, ip] : ranked) ranking.addresses.push_back(ip + ":" + parts[2]);
  return ranking;
}

}  // namespace normd::client
