# docker build --build-arg EXTRAS=cloud,genai --tag tensorgate .
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
ARG EXTRAS=""
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY src src
RUN python -m venv --without-pip /opt/tensorgate \
    && pip --python /opt/tensorgate install --no-cache-dir --constraint constraints.txt ".${EXTRAS:+[$EXTRAS]}"

FROM ${BASE}
ARG EXTRAS=""
# KubeRay probes with wget, and may start Ray from a login shell, which resets PATH.
# hadolint ignore=DL3008
RUN case ",$EXTRAS," in *,ray,* | *,all,*) \
        apt-get update && apt-get install --yes --no-install-recommends wget && rm -r /var/lib/apt/lists/* \
        && ln --symbolic /opt/tensorgate/bin/ray /usr/local/bin/ray ;; \
    esac
# The wheels of llama.cpp and LightGBM use the system's OpenMP.
# hadolint ignore=DL3008
RUN case ",$EXTRAS," in *,gguf,* | *,tabular,* | *,all,*) \
        apt-get update && apt-get install --yes --no-install-recommends libgomp1 && rm -r /var/lib/apt/lists/* ;; \
    esac
COPY --from=build /opt/tensorgate /opt/tensorgate
# Downloads and caches go under HOME, and rollout decisions under XDG_STATE_HOME. Nothing else is written.
ENV PATH=/opt/tensorgate/bin:$PATH HOME=/tmp XDG_STATE_HOME=/state PYTHONUNBUFFERED=1
RUN useradd --uid 10001 --no-log-init --no-create-home --home-dir /tmp tensorgate \
    && mkdir /models && install --directory --owner 10001 --group 0 --mode 0775 /state
VOLUME /state
USER 10001
EXPOSE 8000
ENTRYPOINT ["tensorgate"]
CMD ["serve", "/models", "--host", "0.0.0.0"]
