FROM python:3.11-slim
COPY requirements.txt .
RUN pip install -r requirements.txt
COPY app.py /app/
CMD ["python3", "/app/app.py"]
